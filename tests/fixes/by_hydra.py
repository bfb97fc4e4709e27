"""This runs in the process that has the real Hydra."""


def composed(jobs):
    """For each folder, config and overrides, the config that Hydra gives."""
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    configs = []
    for folder, name, overrides in jobs:
        with initialize_config_dir(folder, version_base=None):
            configs.append(OmegaConf.to_container(compose(name, overrides)))
    return configs
