"""Which recipes are reported on, and which serve to choose."""

from benchmarks.recipes import full_size, language, numbers, selection, unseen, vision

# Each recipe with the rate at which its sweep starts.
SUITES = {
    "reported": {
        vision.resnet18: 1e-3,
        vision.lenet5_sgd: 3e-2,
        vision.pretrained_resnet18: 3e-3,
        vision.little_data: 1e-3,
        vision.vit: 3e-3,
        vision.contrastive: 1e-2,
        vision.diffusion: 1e-2,
        vision.vae: 3e-3,
        language.transformer: 1e-2,
        language.muon: 1e-2,
        language.lstm: 3e-2,
        language.minilm: 3e-4,
        language.minilm_lora: 3e-3,
        numbers.recommender: 1e-2,
        numbers.clicks: 3e-2,
        numbers.graph: 1e-2,
        numbers.forecasting: 1e-2,
        numbers.long_run: 1e-2,
        unseen.mixer: 1e-2,
        unseen.tied_decoder: 1e-2,
        unseen.sharpening: 1e-1,
        unseen.tabular: 1e-3,
        unseen.spring: 1e-1,
        unseen.skip_gram: 3e-1,
        unseen.tones: 1e-2,
    },
    "selection": {
        selection.resnet10: 1e-3,
        selection.resnet10_sgd: 1e-2,
        selection.convnet: 1e-1,
        selection.repeated: 1e-3,
        selection.unknown_constants: 1e-1,
        selection.pretrained_resnet50: 1e-3,
        selection.pretrained_t5: 3e-3,
        selection.pretrained_bert: 3e-4,
    },
    "full-size": {
        full_size.resnet18_20_epochs: 3e-3,
        full_size.vit_20_epochs: 1e-3,
        full_size.language_model_10m: 1e-3,
        full_size.language_model_100m: 3e-4,
    },
}
