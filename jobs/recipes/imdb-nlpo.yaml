# NLPO on IMDB with the settings of RL4LMs, for one GPU. Not yet run at this size.
extends: imdb-ppo.yaml
method: nlpo

algorithm:
  mask: {top_p: 0.9, refresh_every: 5}
