# True online TD(λ) evaluates Boyan's chain, whose exact weights are (−24, −16, −8, 0).
env: torchvfa/BoyanChain-v0
steps: 5000
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    method:
      class_path: torchvfa.methods.TD
      init_args:
        gamma: 1.0
        lam: 0.8
        step_size: 0.05
        features: {class_path: torchvfa.envs.BoyanFeatures}
