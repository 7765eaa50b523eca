"""From a DeePMD input to a trained model."""
