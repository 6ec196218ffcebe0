// The thumbnails of a prompt's images. images.py defines the fields of an image.

const imageLabel = ({ name, size }) => [name, size.join("×")].filter(Boolean).join(", ");

/** Return an image's thumbnail, or null if the report has none. Its address is always a JPEG in the page itself. */
function thumbnailNode(selector, image) {
  if (!Object.hasOwn(thumbnails, image.digest)) return null;
  const src = `data:image/jpeg;base64,${thumbnails[image.digest]}`;
  return withProperties(el(selector), { src, alt: imageLabel(image) });
}

function imagesNode(images) {
  const figure = (image) => {
    const picture = thumbnailNode("img", image) ?? el("p.quiet", "No thumbnail in this report");
    return el("figure", picture, el("figcaption", el("bdi", imageLabel(image))));
  };
  return images ? el("div.images", images.map(figure)) : null;
}

/** Return the images that came after an episode's first turn, such as screenshots. */
const laterImagesNode = ({ laterImages }) =>
  laterImages ? el("div.turn.given", el("small", "images in these turns"), imagesNode(laterImages)) : null;

/** Return the first image of a prompt for its row in a list, where many prompts may have the same words. */
const previewImageNode = ({ images }) => (images ? thumbnailNode("img.icon", images[0]) : null);

const imageDigests = ({ images }) => (images ?? []).map(({ digest }) => digest).join();
