from tests.methods.contract import MethodContract
from torchvfa.methods import AdaptiveQ


class TestAdaptiveQ(MethodContract):
    def make(self, **options):
        return AdaptiveQ(**{"gamma": 0.9} | options)
