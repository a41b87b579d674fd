"""The networks after the backbone: the RPN's head, and those for boxes, masks and keypoints."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE, refuse
from rpnkit.frameworks.maskrcnn_benchmark.backbones import stage, stage_width
from rpnkit.frameworks.maskrcnn_benchmark.config import CHANNELS, CLASSES, RES5
from rpnkit.frameworks.maskrcnn_benchmark.layers import Layers

BOX, MASK, KEYPOINT = "MODEL.ROI_BOX_HEAD", "MODEL.ROI_MASK_HEAD", "MODEL.ROI_KEYPOINT_HEAD"
_TWO_LINEAR, _STACKED_CONVS = "FPN2MLPFeatureExtractor", "FPNXconv1fcFeatureExtractor"


@dataclass(frozen=True)
class Head:
    network: nn.Module  # from pooled features
    width: int  # of its output
    pooler: str  # the config's section that says how its input is pooled


class RpnHead(nn.Module):
    def __init__(self, layers: Layers) -> None:
        super().__init__()
        config = layers.config
        config.choice("MODEL.RPN.RPN_HEAD", ["SingleConvRPNHead"])
        if len(set(config.proposals.anchors_per_cell)) > 1:
            refuse("MODEL.RPN.ANCHOR_SIZES", "One head serves every level, so each needs as many sizes.")
        width, anchors, self.levels = config[CHANNELS], config.proposals.anchors_per_cell[0], config.proposals.levels
        self.hidden = nn.Sequential(layers.conv("rpn.head.conv", width, width, 3), nn.ReLU())
        self.objectness = layers.conv("rpn.head.cls_logits", width, anchors)
        self.deltas = layers.conv("rpn.head.bbox_pred", width, 4 * anchors)

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        hidden = [self.hidden(level) for level in features[: self.levels]]
        return [self.objectness(level) for level in hidden], [self.deltas(level) for level in hidden]


class BoxHead(nn.Module):
    """Pooled features to (class logits, box deltas)."""

    def __init__(self, layers: Layers, trunk: Head) -> None:
        super().__init__()
        config, self.trunk = layers.config, trunk.network
        self.averages = config[f"{BOX}.FEATURE_EXTRACTOR"] == RES5
        # On a trunk that ends in a linear layer, the framework can run only the predictor that does not average.
        predictor = "FastRCNNPredictor" if self.averages else "FPNPredictor"
        if config[f"{BOX}.PREDICTOR"] != predictor:
            config.reject(f"{BOX}.PREDICTOR", f"{predictor!r} after {config[f'{BOX}.FEATURE_EXTRACTOR']}")
        labels, self.agnostic = config.size(CLASSES, least=2), config["MODEL.CLS_AGNOSTIC_BBOX_REG"]
        self.logits = layers.keep("roi_heads.box.predictor.cls_score", nn.Linear(trunk.width, labels))
        groups = 2 if self.agnostic else labels  # of which the first is the background's
        self.deltas = layers.keep("roi_heads.box.predictor.bbox_pred", nn.Linear(trunk.width, 4 * groups))

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.trunk(pooled).mean((2, 3)) if self.averages else self.trunk(pooled)
        deltas = self.deltas(hidden)
        return self.logits(hidden), deltas[:, 4:] if self.agnostic else deltas


def box_trunk(layers: Layers) -> Head:
    config, key = layers.config, "roi_heads.box.feature_extractor"
    kind = config.choice(f"{BOX}.FEATURE_EXTRACTOR", (RES5, _TWO_LINEAR, _STACKED_CONVS), PROPOSALS_ROUTE)
    if kind == RES5:
        return _res5(layers, key)
    cells, normed = config.size(f"{BOX}.POOLER_RESOLUTION") ** 2, config[f"{BOX}.USE_GN"]
    channels, width = config[CHANNELS], config.size(f"{BOX}.MLP_HEAD_DIM")
    if kind == _TWO_LINEAR:
        first = _linear(layers, f"{key}.fc6", channels * cells, width, normed)
        return Head(nn.Sequential(nn.Flatten(), first, _linear(layers, f"{key}.fc7", width, width, normed)), width, BOX)

    convs, inner = nn.Sequential(), config.size(f"{BOX}.CONV_HEAD_DIM")
    dilation = config.size(f"{BOX}.DILATION")
    for _ in range(config.size(f"{BOX}.NUM_STACKED_CONVS", least=0)):  # a layer is stored under its place in the list
        convs.append(layers.conv(f"{key}.xconvs.{len(convs)}", channels, inner, 3, 1, dilation, bias=not normed))
        if normed:
            convs.append(layers.norm(f"{key}.xconvs.{len(convs)}", inner, grouped=True))
        convs.append(nn.ReLU())
        channels = inner
    last = _linear(layers, f"{key}.fc6", channels * cells, width, normed=False)
    return Head(nn.Sequential(convs, nn.Flatten(), last), width, BOX)


def mask_head(layers: Layers, shared: Head) -> Head:
    """Pooled features to a map of logits for each label."""
    config, key = layers.config, "roi_heads.mask"
    if config[f"{MASK}.POSTPROCESS_MASKS"]:
        refuse(
            "masks that are pasted at the network's size",
            f"It pastes on the photo: --set {MASK}.POSTPROCESS_MASKS=false.",
        )
    kind = config.choice(f"{MASK}.FEATURE_EXTRACTOR", (RES5, "MaskRCNNFPNFeatureExtractor"))
    if config[f"{MASK}.SHARE_BOX_FEATURE_EXTRACTOR"]:
        trunk = _share(layers, MASK, key, shared)
    elif kind == RES5:
        trunk = _res5(layers, f"{key}.feature_extractor")
    else:
        normed, dilation = config[f"{MASK}.USE_GN"], config.size(f"{MASK}.DILATION")
        trunk = _convs(layers, MASK, f"{key}.feature_extractor.mask_fcn", dilation, normed)

    network, width = nn.Sequential(trunk.network), trunk.width
    if config.choice(f"{MASK}.PREDICTOR", ("MaskRCNNC4Predictor", "MaskRCNNConv1x1Predictor")) == "MaskRCNNC4Predictor":
        width = config.sizes(f"{MASK}.CONV_LAYERS")[-1]
        network.append(layers.keep(f"{key}.predictor.conv5_mask", nn.ConvTranspose2d(trunk.width, width, 2, 2)))
        network.append(nn.ReLU())
    network.append(layers.conv(f"{key}.predictor.mask_fcn_logits", width, config[CLASSES]))
    return Head(network, config[CLASSES], trunk.pooler)


def keypoint_head(layers: Layers, shared: Head) -> Head:
    """Pooled features to a map of logits for each keypoint."""
    config, key = layers.config, "roi_heads.keypoint"
    config.choice(f"{KEYPOINT}.FEATURE_EXTRACTOR", ["KeypointRCNNFeatureExtractor"])
    config.choice(f"{KEYPOINT}.PREDICTOR", ["KeypointRCNNPredictor"])
    if config[f"{KEYPOINT}.SHARE_BOX_FEATURE_EXTRACTOR"]:
        trunk = _share(layers, KEYPOINT, key, shared)
    else:
        trunk = _convs(layers, KEYPOINT, f"{key}.feature_extractor.conv_fcn")
    keypoints = config.size(f"{KEYPOINT}.NUM_CLASSES")
    coarse = layers.keep(f"{key}.predictor.kps_score_lowres", nn.ConvTranspose2d(trunk.width, keypoints, 4, 2, 1))
    network = nn.Sequential(trunk.network, coarse, nn.Upsample(scale_factor=2.0, mode="bilinear"))
    return Head(network, keypoints, trunk.pooler)


def _res5(layers: Layers, key: str) -> Head:
    """The ResNet's last stage, on each box. It is pooled as the box head is, whichever head it serves."""
    config, inputs = layers.config, stage_width(layers, 3)
    if config[CHANNELS] != inputs:
        config.reject(CHANNELS, f"{inputs}, which {RES5} takes")
    network = stage(layers, f"{key}.head", 4, inputs, blocks=3, dilation=config.size("MODEL.RESNETS.RES5_DILATION"))
    return Head(network, stage_width(layers, 4), BOX)


def _share(layers: Layers, section: str, key: str, trunk: Head) -> Head:
    """A checkpoint holds a shared trunk once for each head."""
    if layers.config[f"{BOX}.FEATURE_EXTRACTOR"] != RES5:
        layers.config.reject(f"{section}.SHARE_BOX_FEATURE_EXTRACTOR", "False where the box head gives no maps")
    layers.keep(f"{key}.feature_extractor", layers.stored.get_submodule("roi_heads.box.feature_extractor"))
    return trunk


def _convs(layers: Layers, section: str, key: str, dilation: int = 1, normed: bool = False) -> Head:
    network, inputs = nn.Sequential(), layers.config[CHANNELS]
    for number, width in enumerate(layers.config.sizes(f"{section}.CONV_LAYERS"), 1):
        name = f"{key}{number}"
        network.append(layers.conv(f"{name}.0" if normed else name, inputs, width, 3, 1, dilation, bias=not normed))
        if normed:
            network.append(layers.norm(f"{name}.1", width, grouped=True))
        network.append(nn.ReLU())
        inputs = width
    return Head(network, inputs, section)


def _linear(layers: Layers, key: str, inputs: int, width: int, normed: bool) -> nn.Module:
    linear = layers.keep(f"{key}.0" if normed else key, nn.Linear(inputs, width, bias=not normed))
    norm = layers.norm(f"{key}.1", width, grouped=True) if normed else nn.Identity()
    return nn.Sequential(linear, norm, nn.ReLU())
