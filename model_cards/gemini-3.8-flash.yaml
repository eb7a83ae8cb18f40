version: 1
name: Gemini-3.8-Flash
backend: vpreid_gemini
arguments:
  model: gemini-3.8-flash
  scoring: text
  temperature: default
  max_new_tokens: 16384
family: Gemini
billion_parameters: unknown
license: proprietary
pixels: long side at most 1,024, then the vendor's own resizing
training_sets: unknown
notes: Logprobs and temperature are deprecated for Gemini 3. The names of 3.5 and 3.7 Flash now lead to another
  model, so they have no cards.
