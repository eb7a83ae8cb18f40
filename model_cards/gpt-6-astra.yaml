version: 1
name: GPT-6-astra
backend: vpreid_openai
arguments:
  model: gpt-6-astra
  scoring: text
  temperature: default
  max_new_tokens: 16384
family: GPT
billion_parameters: unknown
license: proprietary
pixels: long side at most 1,024, then the vendor's own resizing
training_sets: unknown
notes: It always reasons, so it gives no logprobs and takes no temperature.
