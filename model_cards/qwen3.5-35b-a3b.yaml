version: 1
name: Qwen3.5-35B-A3B
backend: hf
arguments:
  pretrained: Qwen/Qwen3.5-35B-A3B
family: Qwen3.5
billion_parameters: 35
license: unknown
pixels: 64 to 512 tokens an image
training_sets: unknown
notes: A mixture of experts with 3 billion active parameters.
