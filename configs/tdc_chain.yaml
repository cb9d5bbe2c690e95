# TDC learns the greedy policy's action values on the 20-state chain, from exploratory play.
env: torchvfa/ChainWalk20-v0
steps: 20000
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    exploration:
      class_path: torchvfa.Exploration
      init_args: {epsilon: 0.3}
    method:
      class_path: torchvfa.methods.TDC
      init_args:
        gamma: 0.9
        n_actions: 2
        features:
          class_path: torchvfa.nn.RBFGrid
          init_args: {low: 0, high: 19, points: 8}
