"""Runs inside the workers: measures a quantised model, and plants faults in it."""

import torch


class QuantisedProbe:
    def _parameters_ending(self, ending):
        return [x.data for name, x in self.get_model().named_parameters() if name.endswith(ending)]

    def parameter_bytes(self):
        """MLA's layers have views of one weight."""
        storages = {parameter.untyped_storage() for parameter in self.get_model().parameters()}
        return str(sum(storage.nbytes() for storage in storages))

    def reverse_weight_scales(self):
        for scales in self._parameters_ending("weight_scale"):
            scales.copy_(scales.cpu().flip(-1))

    def negate_weight_offsets(self):
        for offsets in self._parameters_ending("weight_offset"):
            offsets.copy_(-offsets.cpu())

    def swap_nibbles(self):
        for words in (x for x in self._parameters_ending("weight") if x.dtype == torch.int32):
            pairs = words.cpu().view(torch.uint8)
            words.copy_((pairs << 4 | pairs >> 4).view(torch.int32))

    def drop_norm_biases(self):
        """In place: a graph would go on reading a bias that had been freed."""
        for layer in self.get_model().modules():
            for hook in layer._forward_hooks.values():
                hook.args[0].data.zero_()

    def draft_has_a_head_of_its_own(self):
        target = self.get_model().lm_head
        return [layer is not target for layer in self._draft_modules("shared_head.head")]

    def drafts_mixer_and_embeddings(self):
        draft = self.model_runner.speculator.model.model
        return {"mixer": draft.fc.weight.tolist(), "embeddings": draft.embed_tokens.weight.tolist()}

    def _draft_modules(self, ending):
        modules = self.model_runner.speculator.model.named_modules()
        return [layer for name, layer in modules if name.endswith(ending)]

    def where_the_drafts_norm_puts_the_first_value(self):
        norms = self._draft_modules("hnorm")
        first = torch.eye(1, len(norms[0].weight)).to(norms[0].weight)
        return [norm(first).cpu().abs().argmax().item() for norm in norms]
