"""On-policy actor-critic methods, in which each token is an action (Ramamurthy et al., 2023).

Shapes are written as in `trainer.text`; P counts the policy's weights.
"""

METHODS = {
    "ppo": ("settings:PpoJob", "ppo:Ppo"),
    "nlpo": ("settings:NlpoJob", "nlpo:Nlpo"),
    "a2c": ("settings:A2cJob", "a2c:A2c"),
    "trpo": ("settings:TrpoJob", "trpo:Trpo"),
}
