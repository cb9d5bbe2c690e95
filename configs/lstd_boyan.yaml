# LSTD(λ) evaluates Boyan's chain on a growing batch.
env: torchvfa/BoyanChain-v0
trainer:
  max_steps: 20  # rounds, of one fit each
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    round_steps: 100
    method:
      class_path: torchvfa.methods.LSTD
      init_args:
        lam: 0.5
        gamma: 1.0
        features: {class_path: torchvfa.envs.BoyanFeatures}
