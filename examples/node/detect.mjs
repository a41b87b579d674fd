// Prints a photo's detections as JSON: node detect.mjs MODEL.onnx PHOTO
// The model must be exported with --end-to-end, so that it resizes the photo itself.
import ort from "onnxruntime-node";
import sharp from "sharp";

const [modelPath, photoPath] = process.argv.slice(2);
const session = await ort.InferenceSession.create(modelPath);
if (!session.inputNames.includes("photos")) {
  console.error(`${modelPath} does not take photos. Export it with --end-to-end.`);
  process.exit(2);
}

// Upright 8-bit RGB, with the stored colours and no colour profile applied, as Pillow reads it.
const { data, info } = await sharp(photoPath, { autoOrient: true, ignoreIcc: true })
  .removeAlpha()
  .toColourspace("srgb")
  .raw()
  .toBuffer({ resolveWithObject: true });

const photos = new ort.Tensor("uint8", data, [1, info.height, info.width, 3]);
const { boxes, scores, labels, counts } = await session.run({ photos });

const detections = Array.from({ length: counts.data[0] }, (_, row) => ({
  box: Array.from(boxes.data.subarray(4 * row, 4 * row + 4)), // x1, y1, x2, y2 in the photo's pixels
  score: scores.data[row],
  label: labels?.data[row], // a proposer has none
}));
console.log(JSON.stringify(detections));
