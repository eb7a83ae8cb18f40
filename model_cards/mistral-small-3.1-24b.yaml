version: 1
name: Mistral-Small-3.1-24B
backend: hf
arguments:
  pretrained: mistralai/Mistral-Small-3.1-24B-Instruct-2503
family: Mistral 3
billion_parameters: 24
license: unknown
pixels: 64 to 512 tokens an image
training_sets: unknown
