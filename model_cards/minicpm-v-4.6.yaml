version: 1
name: MiniCPM-V-4.6
backend: hf
arguments:
  pretrained: openbmb/MiniCPM-V-4.6
family: MiniCPM-V
billion_parameters: unknown
license: apache-2.0
pixels: about 64 tokens for each slice of 448x448 pixels
training_sets: unknown
