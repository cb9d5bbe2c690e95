# The default agent learns mountain car: what `torchvfa fit --env MountainCar-v0` runs, as a config to start from.
env: MountainCar-v0
steps: 20000
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    method:
      class_path: torchvfa.methods.AdaptiveQ
      init_args:
        gamma: 0.99
