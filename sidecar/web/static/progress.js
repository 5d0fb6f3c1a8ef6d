// Follows a search or a send, and then shows its result. The server stops a search that nobody follows.
async function follow(panel) {
  for (;;) {
    const response = await fetch(panel.dataset.status); // the server takes its time to answer
    const status = response.ok ? await response.json() : { done: true };
    if (status.done) return;
    if (status.progress) panel.querySelector("progress").value = status.progress;
    panel.querySelector("#found").textContent = status.records.toLocaleString("en");
  }
}

const panel = document.getElementById("progress");
follow(panel).then(
  () => location.replace(panel.dataset.then),
  () => (panel.querySelector("p").textContent = "The connection was lost. Reload the page to try again."),
);
