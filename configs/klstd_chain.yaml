# Kernel LSTD inside policy iteration, on one batch of random play in the 20-state chain.
env: torchvfa/ChainWalk20-v0
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    grow: false
    round_steps: 5000
    method:
      class_path: torchvfa.methods.KLSTD
      init_args:
        kernel:
          class_path: torchvfa.nn.GaussianKernel
          init_args: {width: 1.0}
        gamma: 0.9
        n_actions: 2
