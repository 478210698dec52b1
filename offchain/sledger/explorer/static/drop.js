// The form works without this. With it, a file can be dropped anywhere on the page.
const form = document.querySelector("form.drop");

document.addEventListener("dragover", (event) => {
  event.preventDefault();
  form.classList.add("over");
});
document.addEventListener("dragleave", () => form.classList.remove("over"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  form.classList.remove("over");
  form.elements.record.files = event.dataTransfer.files;
  form.requestSubmit();
});
