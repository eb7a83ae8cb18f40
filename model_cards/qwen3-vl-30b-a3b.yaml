version: 1
name: Qwen3-VL-30B-A3B
backend: hf
arguments:
  pretrained: Qwen/Qwen3-VL-30B-A3B-Instruct
family: Qwen3-VL
billion_parameters: 30
license: unknown
pixels: 64 to 512 tokens an image
training_sets: unknown
notes: A mixture of experts with 3 billion active parameters.
