version: 1
name: golden
base: mock
arguments:
  seed: 7
training_sets: [Market-1501]
retires: 2099-01-01
notes: A derived card.
