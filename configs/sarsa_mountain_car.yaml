# True online SARSA(λ) on tiles. Zero weights are optimistic here, so it needs no random actions.
env: MountainCar-v0
steps: 100000
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    round_steps: 25
    exploration:
      class_path: torchvfa.Exploration
      init_args: {epsilon: 0.0}
    method:
      class_path: torchvfa.methods.SARSA
      init_args:
        gamma: 1.0
        step_size: 0.0625
        features:
          class_path: torchvfa.nn.TileCoding
          init_args: {low: [-1.2, -0.07], high: [0.6, 0.07], tiles: 8, tilings: 8}
