# Equi-gradient TD(λ) learns Q for mountain car, with no model.
env: MountainCar-v0
steps: 60000
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    round_episodes: 2
    method:
      class_path: torchvfa.methods.EquiGradientTD
      init_args:
        gamma: 0.99
        lam: 0.9
        stop_ratio: 0.5
        preference: 1.3
        redundancy: 0.005
        max_candidates: 200
