//! `resnet18`, `resnet34` and `resnet50`: torchvision's image classifiers.

use ckpt_train::models::resnet::{self, ResNet};
use ckpt_train::weights::Conventions;
use ckpt_train::{Model, Result};

use super::kind::{Kind, Rates, Setup};
use crate::config::DataKind::{Idx, Images, Synthetic, Tensors};
use crate::config::{Example, KindSpec};
use crate::job::weights::{Axis, Side, WeightLayout};
use crate::prediction::{Inputs, Request, classify};

pub(super) struct ResNetKind {
    name: &'static str,
    network: ResNet,
    /// A tensor that it has, and one that only the next larger ResNet has.
    marks: [&'static str; 2],
}

impl ResNetKind {
    pub(super) const RESNET18: Self = Self {
        name: "resnet18",
        network: resnet::RESNET18,
        marks: ["layer3.1.conv2.weight", "layer3.2.conv2.weight"],
    };
    pub(super) const RESNET34: Self = Self {
        name: "resnet34",
        network: resnet::RESNET34,
        marks: ["layer3.5.conv2.weight", "layer3.5.conv3.weight"],
    };
    pub(super) const RESNET50: Self = Self {
        name: "resnet50",
        network: resnet::RESNET50,
        marks: ["layer3.5.conv3.weight", "layer3.6.conv3.weight"],
    };
}

impl Kind for ResNetKind {
    fn spec(&self) -> KindSpec {
        KindSpec {
            template: include_str!("templates/resnet.toml"),
            has_batch_norm: true,
            ..KindSpec::new(self.name, Example::Image, &[Images, Idx, Tensors, Synthetic])
        }
    }

    fn model(&self, Setup { data, .. }: Setup) -> Result<Model> {
        let [classes, _] = data.task().sizes();
        let pixels = data.preprocessing();
        self.network.model(classes, pixels.mean, pixels.std)
    }

    fn weights(&self) -> WeightLayout {
        WeightLayout {
            conventions: Conventions { classifier: Some("fc"), ..Conventions::NONE },
            axes: &[Axis { things: "classes", side: Side::Target, parameters: &["fc.weight", "fc.bias"] }],
        }
    }

    fn has_tensors(&self, has: &dyn Fn(&str) -> bool) -> bool {
        has(self.marks[0]) && !has(self.marks[1])
    }

    fn rates(&self, _setup: Setup) -> Rates {
        Rates { from_scratch: 1e-3, fine_tuning: 1e-3 }
    }

    fn recomputed_in(&self, block: &str, least: bool) -> Option<&'static str> {
        match block {
            "fc" => None,
            _ if least => Some("convolutions and batch norm recomputed"),
            _ => Some("batch norm recomputed"),
        }
    }

    fn predict(&self, request: &Request, inputs: Inputs) -> Result<()> {
        let [classes, _] = request.task.sizes();
        let pixels = request.preprocessing();
        classify(request, inputs, self.network.predictor(classes, pixels.mean, pixels.std)?)
    }
}
