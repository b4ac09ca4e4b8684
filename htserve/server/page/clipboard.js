import { button } from "./dom.js";
import { toast } from "./toast.js";

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP from another machine there is no Clipboard API, but the old command still works.
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply, { once: true });
  if (document.execCommand("copy")) return;
  document.removeEventListener("copy", supply);
  throw new Error("the browser refused");
}

/** `text` is a function, so that a button made early in a reply copies all of it. */
export function copyButton(text, ariaLabel = "Copy") {
  async function click({ currentTarget }) {
    try {
      await copy(text());
      currentTarget.textContent = "Copied";
      setTimeout(() => (currentTarget.textContent = "Copy"), 1500);
    } catch (error) {
      toast(`Could not copy: ${error.message}`);
    }
  }
  return button(".plain", "Copy", click, { ariaLabel });
}
