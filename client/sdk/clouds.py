"""Clouds as objects, for `Resources(cloud=stoker.AWS())`. Each is only its name."""


class Cloud:
    def __repr__(self) -> str:
        return type(self).__name__


class AWS(Cloud):
    pass


class Azure(Cloud):
    pass


class GCP(Cloud):
    pass


class Kubernetes(Cloud):
    pass


class Slurm(Cloud):
    pass


class SSH(Cloud):
    pass
