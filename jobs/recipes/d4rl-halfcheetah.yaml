# The same on HalfCheetah medium or medium-replay. Not yet run at this size.
# For medium-expert the paper has `planning.horizon: 15`.
extends: d4rl-hopper.yaml
data: {train: d4rl/halfcheetah_medium-v2.hdf5}
environment: {id: HalfCheetah-v4}
planning: {horizon: 5, beam_width: 32}
