# OMP-TD evaluates random play on the chain, among 1,000 noise features, and picks its own size.
env: torchvfa/ChainWalk20-Noise1000-v0
trainer:
  max_steps: 1  # rounds, of one fit each
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    grow: false
    round_steps: 800
    method:
      class_path: torchvfa.methods.OMPTD
      init_args:
        gamma: 0.9
        features:
          class_path: torchvfa.nn.Concat
          init_args:
            split: true
            parts:
              - class_path: torchvfa.nn.Concat
                init_args:
                  parts:
                    - {class_path: torchvfa.nn.Constant, init_args: {in_features: 1}}
                    - {class_path: torchvfa.nn.RBFGrid, init_args: {low: [0], high: [19], points: 5}}
              - {class_path: torchvfa.nn.RawState, init_args: {in_features: 1000}}
