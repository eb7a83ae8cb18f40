version: 1
name: GLM-4.1V-9B-Thinking
backend: hf
arguments:
  pretrained: zai-org/GLM-4.1V-9B-Thinking
  max_new_tokens: 4096
family: GLM-4V
billion_parameters: 9
license: mit
pixels: 64 to 512 tokens an image
training_sets: unknown
notes: It reasons before it answers, so it suits the MCQ tasks.
