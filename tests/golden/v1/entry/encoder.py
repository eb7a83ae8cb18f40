from vpreid_tasks.models.embed import Encoder


def load(weights, device):
    return Encoder(lambda images: images.flatten(1))
