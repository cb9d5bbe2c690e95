# Compressed BEBF evaluates random play in puddle world on 107,584 tiles.
env: torchvfa/PuddleWorld-v0
trainer:
  max_steps: 5  # rounds
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    round_steps: 10000
    method:
      class_path: torchvfa.methods.CBEBF
      init_args:
        gamma: 0.9
        features:
          class_path: torchvfa.nn.TileCoding
          init_args: {low: [0, 0], high: [1, 1], tiles: 40, tilings: 64}
