version: 1
name: GPT-6-sol
backend: vpreid_openai
arguments:
  model: gpt-6-sol
  reasoning_effort: none
  top_logprobs: 5
family: GPT
billion_parameters: unknown
license: proprietary
pixels: long side at most 1,024, then the vendor's own resizing
training_sets: unknown
notes: Logprobs need reasoning off, and are unverified on images. Reported to refuse more than 5 top logprobs.
