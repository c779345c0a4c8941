"""What the docs leave to the user. test_docs_on_tfx.py adds the README's Trainer module to it."""

import keras
import tensorflow_transform as tft


def preprocessing_fn(inputs):
    return {"x": tft.scale_to_z_score(inputs["id"]), "label": inputs["label"]}


def build_model(feature_spec, num_outputs):
    inputs = {name: keras.Input(feature.shape, name=name) for name, feature in feature_spec.items()}
    model = keras.Model(inputs, keras.layers.Dense(num_outputs)(inputs["x"]))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
