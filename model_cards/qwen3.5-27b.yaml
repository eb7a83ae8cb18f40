version: 1
name: Qwen3.5-27B
backend: hf
arguments:
  pretrained: Qwen/Qwen3.5-27B
family: Qwen3.5
billion_parameters: 27
license: unknown
pixels: 64 to 512 tokens an image
training_sets: unknown
