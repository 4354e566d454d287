# The same on Walker2d medium. Not yet run at this size.
# For medium-expert the paper has `planning.horizon: 5`. For medium-replay it has `train.epochs: 80` and
# `planning: {horizon: 20, beam_width: 32, k_act: 40, cdf_act: null}`.
extends: d4rl-hopper.yaml
data: {train: d4rl/walker2d_medium-v2.hdf5}
environment: {id: Walker2d-v4}  # v5 changes the friction of one foot
