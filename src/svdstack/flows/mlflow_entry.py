"""A svdstack blend as an MLflow model. This file is copied into each one, and MLflow runs it."""

import mlflow.models
from mlflow.pyfunc.model import PythonModel, PythonModelContext

import svdstack


class BlendModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self.blend = svdstack.load(context.artifacts["blend"])

    # MLflow would read type hints here as a schema, and warns about any that are not lists.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        columns = [name for name in ("user", "item", "time") if name in model_input]
        return self.blend.predict(model_input[columns])


mlflow.models.set_model(BlendModel())
