# GTD2 evaluates random play on the 20-state chain.
env: torchvfa/ChainWalk20-v0
steps: 20000
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    method:
      class_path: torchvfa.methods.GTD2
      init_args:
        gamma: 0.9
        lam: 0.8
        features:
          class_path: torchvfa.nn.Polynomial
          init_args: {low: 0, high: 19, degree: 4}
