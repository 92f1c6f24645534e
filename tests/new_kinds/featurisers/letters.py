from dataclasses import dataclass, replace

import numpy as np

from fastlr.data.validation import validated
from fastlr.featurisers.featuriser import Featuriser


@dataclass(frozen=True)
class Letters(Featuriser):
    kind = "letters"

    alphabet: str

    n_features = property(lambda self: len(self.alphabet))

    def transform(self, records):
        texts = map(records.texts.text, range(len(records)))
        counts = np.array([list(map(text.count, self.alphabet)) for text in texts], np.float32)
        metadata = {**records.metadata(), "columns": None}
        return replace(validated(counts, 1, training=True), **metadata)

    def names(self, records, features):
        return [self.alphabet[k] for k in features]

    def settings(self):
        return {"alphabet": self.alphabet}

    def stored(self):
        return {}

    @classmethod
    def restored(cls, settings, arrays):
        return cls(**settings)
