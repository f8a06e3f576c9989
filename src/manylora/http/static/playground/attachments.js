// The images that go with the next message. They can be chosen, pasted or dropped.

import { $, button, element, setText } from "../dom.js";

export class Attachments {
  #images = [];

  constructor() {
    $("attach").onclick = () => $("image-files").click();
    $("image-files").onchange = (event) => {
      this.#add([...event.target.files]);
      event.target.value = "";
    };
    $("composer").onpaste = (event) => {
      // Office programs copy a picture of the text beside the text.
      if (event.clipboardData.types.includes("text/plain")) return;
      this.#receive(event, event.clipboardData.files);
    };
    // Anywhere on the page, or the browser would open the file in the conversation's place.
    $("playground").ondrop = (event) => this.#receive(event, event.dataTransfer.files);
    $("playground").ondragover = (event) => event.preventDefault();
  }

  // An image is {name, url}, and the URL holds its bytes.
  get images() {
    return this.#images;
  }

  set images(images) {
    this.#images = images;
    const items = images.map((image) => {
      const remove = () => (this.images = images.filter((other) => other !== image));
      const properties = { ariaLabel: `Remove ${image.name}` };
      return element("li", {}, thumbnail(image), button("×", remove, properties));
    });
    $("attachments").replaceChildren(...items);
  }

  #receive(event, files) {
    if (files.length === 0) return;
    event.preventDefault();
    if ($("attach").hidden) setText($("composer-error"), "This model takes no images here.");
    else this.#add([...files]);
  }

  async #add(files) {
    setText($("composer-error"), "");
    for (const file of files) {
      try {
        (await createImageBitmap(file)).close();
        const url = await dataUrl(file);
        this.images = [...this.images, { name: file.name, url }];
      } catch {
        setText($("composer-error"), `${file.name} cannot be read. Use a JPEG, PNG, WebP or GIF.`);
      }
    }
  }
}

export function thumbnail({ name, url }) {
  return element("img", { src: url, alt: name });
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
