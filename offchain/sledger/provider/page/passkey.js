const find = (selector) => document.querySelector(selector);
const say = (text) => (find("#outcome").textContent = text);
// How often the page looks before it says that the terminal is not answering.
const PATIENCE = 20;
// In the fragment, it reaches no Referer header.
const path = `/v1/ceremonies/${encodeURIComponent(location.hash.slice(1))}`;

async function ask(request) {
  let response, answer;
  try {
    response = await fetch(path, request);
    answer = await response.json();
  } catch {
    throw new Error("The provider's node does not answer. Check your connection, and run the command again.");
  }
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// A new passkey counts only once the terminal has signed for it with the wallet.
async function waitForTheTerminal() {
  say("Waiting for your terminal to add the passkey.");
  for (let tries = 1; (await ask()).made; tries++) {
    if (tries === PATIENCE) {
      say("The passkey is not added: your terminal has not confirmed it. If its command has ended, run it again.");
    }
    await new Promise((resume) => setTimeout(resume, tries < PATIENCE ? 250 : 2000));
  }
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
  if (ceremony.bookingId) {
    return say("The node accepted your passkey. Go back to your terminal.");
  }
  await waitForTheTerminal();
  say("Done. The passkey is added. Close this page, and go back to your terminal.");
}

function purposeOf({ bookingId, token }) {
  if (!token) return `Open a shell in booking ${bookingId}`;
  const hours = Math.ceil(token.seconds / 3600);
  const time = hours > 48 ? `${Math.ceil(hours / 24)} days` : hours > 1 ? `${hours} hours` : "up to an hour";
  return token.label
    ? `Make the token "${token.label}", which opens booking ${bookingId} with no passkey for ${time}`
    : `Sign in to booking ${bookingId} for ${time}`;
}

async function show() {
  if (!window.PublicKeyCredential?.parseRequestOptionsFromJSON) {
    throw new Error("This browser is too old for passkeys. Open the link in a newer one.");
  }
  if (!/^#[\w-]{43}$/.test(location.hash)) throw new Error("The link is cut short. Copy all of it from your terminal.");
  const ceremony = await ask();
  if (ceremony.state !== "waiting") throw new Error("That link has been used. Run the command again for a new one.");
  const button = find("button");
  find("h1").textContent = ceremony.bookingId ? purposeOf(ceremony) : "Make a passkey";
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
