const find = (selector) => document.querySelector(selector);
const say = (text) => (find("#outcome").textContent = text);
// In the fragment, it reaches no Referer header.
const path = `/v1/ceremonies/${encodeURIComponent(location.hash.slice(1))}`;

async function ask(request) {
  const response = await fetch(path, request);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

async function useAuthenticator({ bookingId, options }) {
  const { credentials } = navigator;
  return bookingId
    ? credentials.get({ publicKey: PublicKeyCredential.parseRequestOptionsFromJSON(options) })
    : credentials.create({ publicKey: PublicKeyCredential.parseCreationOptionsFromJSON(options) });
}

async function answer(ceremony) {
  let credential;
  try {
    credential = await useAuthenticator(ceremony);
  } catch {
    return say("No passkey was used. Try again, with a device that has one for this wallet.");
  }
  find("#question").hidden = true;
  await ask({ method: "POST", body: JSON.stringify({ credential }) });
  say("Done. Close this page, and go back to your terminal.");
}

async function show() {
  if (!window.PublicKeyCredential?.parseRequestOptionsFromJSON) {
    throw new Error("This browser is too old for passkeys. Open the link in a newer one.");
  }
  if (!/^#[\w-]{43}$/.test(location.hash)) throw new Error("The link is cut short. Copy all of it from your terminal.");
  const ceremony = await ask();
  if (ceremony.state !== "waiting") throw new Error("That link has been used. Run the command again for a new one.");
  const button = find("button");
  find("h1").textContent = ceremony.bookingId ? `Open a shell in booking ${ceremony.bookingId}` : "Make a passkey";
  button.textContent = ceremony.bookingId ? "Sign in with a passkey" : "Make a passkey";
  find("#wallet").textContent = ceremony.wallet;
  find("#code").textContent = ceremony.code;
  find("#question").hidden = false;
  button.onclick = async () => {
    button.disabled = true;
    await answer(ceremony).catch((error) => say(error.message));
    button.disabled = false;
  };
}

addEventListener("hashchange", () => location.reload());
show().catch((error) => say(error.message));
