# Online sparse GP-SARSA learns Q for the swing-up task, with no model.
env: torchvfa/SwingUp-v0
trainer:
  max_steps: 200  # rounds, of one episode each
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    method:
      class_path: torchvfa.methods.GPSARSA
      init_args:
        kernel:
          class_path: torchvfa.nn.StateActionKernel
          init_args:
            state_kernel:
              class_path: torchvfa.nn.GaussianKernel
              init_args: {width: [0.6, 2.0], periods: [6.283185307179586, null]}
            action_kernel:
              class_path: torchvfa.nn.GaussianKernel
              init_args: {width: 2.0}
        gamma: 0.95
        noise: 0.1
        forgetting: 0.02
        tolerance: 0.02
