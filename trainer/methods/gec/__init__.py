"""Grammar correction by edit labels (GECToR, Omelianchuk et al., 2020), supervised and by REINFORCE."""

METHODS = {
    "gec-sft": ("settings:GecSftJob", "training:GecSft"),
    "gec": ("settings:GecJob", "reinforce:Gec"),
}
