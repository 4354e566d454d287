# The Trajectory Transformer on a D4RL Hopper set with the paper's settings, for one GPU. Not yet run at this size.
# Put the data in d4rl/ beside a copy of this file. These settings serve medium and medium-expert;
# for medium-replay the paper has `train.epochs: 80`.
method: trajectory

model: {layers: 4, heads: 4, width: 128, dropout: 0.1}

data:
  train: d4rl/hopper_medium-v2.hdf5

environment:
  id: Hopper-v4                 # v5 pays rewards differently from the data
  episodes: 15

algorithm:
  gamma: 0.99
  termination_penalty: -100
  window: 10
  bins: 100
  binning: quantile
  action_weight: 5
  scale_epochs: true            # train.epochs counts epochs of a million windows

planning: {horizon: 15, beam_width: 128, n_expand: 2, k_obs: 1, cdf_act: 0.6, max_context_transitions: 5}

optimizer: {lr: 6.0e-4, betas: [0.9, 0.95], weight_decay: 0.1}

train: {epochs: 50, batch_size: 256}
