version: 1
name: Qwen3.5-0.8B
backend: hf
arguments:
  pretrained: Qwen/Qwen3.5-0.8B
family: Qwen3.5
billion_parameters: 0.8
license: apache-2.0
pixels: 64 to 512 tokens an image
training_sets: unknown
