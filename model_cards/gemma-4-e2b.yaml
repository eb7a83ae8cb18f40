version: 1
name: Gemma-4-E2B
backend: hf
arguments:
  pretrained: google/gemma-4-E2B-it
family: Gemma 4
billion_parameters: unknown
license: apache-2.0
pixels: up to 280 tokens an image
training_sets: unknown
