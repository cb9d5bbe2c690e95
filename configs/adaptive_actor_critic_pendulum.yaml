# The agent for continuous actions learns to swing up a pendulum: what `torchvfa fit --env Pendulum-v1` runs.
env: Pendulum-v1
steps: 5000
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    method:
      class_path: torchvfa.methods.AdaptiveActorCritic
      init_args:
        gamma: 0.99
