// From a pasted or chosen file to a data URL that a model can read.

const MAX_SIDE = 2048;
const MAX_KEPT_BYTES = 2 ** 20; // every request carries all of a chat's images, and may have 64 MiB
const KEPT_TYPES = ["image/png", "image/jpeg"];

/** A small PNG or JPEG stays as it is, and any other image becomes a JPEG. Rejects what the browser cannot decode. */
export async function toDataUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const isKept = scale === 1 && file.size <= MAX_KEPT_BYTES && KEPT_TYPES.includes(file.type);
  return read(isKept ? file : await asJpeg(bitmap, scale));
}

function asJpeg(bitmap, scale) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // or what is transparent would turn black
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
}

function read(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });
}
