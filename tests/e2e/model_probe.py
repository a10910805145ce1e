"""Runs inside the workers: looks at linear layers, sinks and towers, and plants faults in them."""

import torch


class ModelProbe:
    def _layers_called(self, ending):
        return [layer for layer in self.get_model().modules() if ending in type(layer).__name__]

    def classes_of(self, ending):
        return sorted({type(layer).__name__ for layer in self._layers_called(ending)})

    def keep_stale_linear_states(self):
        """A new request then starts from whatever an earlier one left in its page."""
        from hwplugin.portable.linear.mixer import Pages

        read = Pages.read
        Pages.read = lambda pages, ids, is_new: read(pages, ids, torch.zeros_like(is_new))

    def ignore_rejections(self):
        """The next step then goes on from the state after the first token, whatever stood."""
        bookmarks = self.model_runner.model_state._bookmarks
        advance = bookmarks.advance

        def from_the_running_page(requests, starts, *rest):
            bookmarks._lengths[requests] = starts
            return advance(requests, starts, *rest)

        bookmarks.advance = from_the_running_page

    def drop_sinks(self):
        for layer in self._attention_layers():
            layer.impl.sinks = None
