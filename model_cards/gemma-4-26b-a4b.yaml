version: 1
name: Gemma-4-26B-A4B
backend: hf
arguments:
  pretrained: google/gemma-4-26B-A4B-it
family: Gemma 4
billion_parameters: 26
license: unknown
pixels: up to 280 tokens an image
training_sets: unknown
notes: A mixture of experts with 4 billion active parameters.
