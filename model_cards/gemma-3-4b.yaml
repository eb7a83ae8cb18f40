version: 1
name: Gemma-3-4B
backend: hf
arguments:
  pretrained: google/gemma-3-4b-it
family: Gemma 3
billion_parameters: 4
license: gemma
pixels: 896x896 pixels, 256 tokens
training_sets: unknown
notes: The hub serves it only after you accept its terms.
