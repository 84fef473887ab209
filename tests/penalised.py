"""A user's sublayer that adds losses of its own."""

from attnres_train.extend import AuxOutputs, ParameterSpec, Stateless, Sublayer, SublayerSpec


class Penalised(SublayerSpec):
    def __init__(self, model, activity=0.3, size=0.2, logged_as="activity"):
        super().__init__(model)
        self.activity, self.size, self.logged_as = activity, size, logged_as

    def parameters(self):
        return {"mix": ParameterSpec({"mix": (self.model.hidden, self.model.hidden)})}

    def module_class(self):
        return PenalisedModule


class PenalisedModule(Sublayer):
    def forward(self, hidden_states, sequences, aux):
        inner = self.linear(hidden_states, self.mix).tanh()
        aux.add_loss(self.spec.logged_as, self.spec.activity * inner.square().mean())
        aux.add_loss("size", self.spec.size * self.mix.square().sum())  # so the weight gets three gradients a pass
        aux.add_loss("constant", hidden_states.new_tensor(0.25))
        return self.linear(inner, self.mix)

    def start_decoding(self, sequences):
        return Stateless(lambda hidden_states, _: self.forward(hidden_states, None, AuxOutputs()))
