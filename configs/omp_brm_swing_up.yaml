# Policy iteration with OMP-BRM, which picks from grids of three scales.
env: torchvfa/SwingUp-v0
trainer:
  max_steps: 15  # rounds, of one fit each
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    grow: false
    round_steps: 4000
    method:
      class_path: torchvfa.methods.OMPBRM
      init_args:
        n_actions: 3
        max_features: 100
        gamma: 0.9
        features:
          class_path: torchvfa.nn.RBFGrid
          init_args: {low: [-3.15, -10], high: [3.15, 10], points: [3, 6, 12]}
