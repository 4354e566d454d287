"""A learned noise schedule for a frozen flow model (TPDM, Ye et al., 2025), and a small such model."""

METHODS = {
    "flow": ("settings:FlowJob", "flow:Flow"),
    "diffusion": ("settings:DiffusionJob", "method:Diffusion"),
}
